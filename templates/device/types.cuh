// The names that device code uses for its scalars. Elements narrower than f32 travel as their bits.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// The unit of wide loads and stores.
struct alignas(16) Piece {
  u32 words[4];
};

// Half a piece: four elements of 16 bits.
struct alignas(8) Quad {
  u32 words[2];
};

// The float formats of a dot's operands.
enum class Format { F16, BF16, E4M3, E4M3Fnuz };
