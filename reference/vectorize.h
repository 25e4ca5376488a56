// ISOBIT_VECTORIZED compiles a function for each generation of vector instructions, and picks one
// when the library loads. Its helpers must be always_inline. All the versions give the same bits.
#pragma once

// The choice is made before ThreadSanitizer has started, which it doesn't survive.
#if defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define ISOBIT_VECTORIZED
#endif
#endif

#if !defined(ISOBIT_VECTORIZED)
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define ISOBIT_VECTORIZED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define ISOBIT_VECTORIZED
#endif
#endif

// Goes before a short loop that should become vector instructions, and not be unrolled first.
#if defined(__clang__)
#define ISOBIT_LOOP_OVER_LANES _Pragma("clang loop vectorize_width(16) unroll(disable)")
#else
#define ISOBIT_LOOP_OVER_LANES _Pragma("GCC unroll 1")
#endif
