// The instructions that compiled templates leave to the emulator. Both sides include this file,
// and templates have no standard headers, so it uses built-in types only.
#pragma once

extern "C" {

[[noreturn]] void emulate_fault(const char* what);

// threads.cpp
int emulate_thread_index();
int emulate_block_index();
int emulate_block_count();
void* emulate_shared_memory(unsigned long bytes);
void emulate_block_barrier();
void emulate_team_barrier(int team, int threads);
void emulate_cluster_barrier();
void emulate_wave_barrier();
int emulate_shuffle(int value, int lane);
unsigned long long emulate_ballot(bool vote);
int emulate_shared_increment(int* counter);
void emulate_wait_for_predecessor();
void emulate_release_successor();
void emulate_set_registers(int count);

// scalars.cpp
float emulate_widen_f16(unsigned short bits);
unsigned short emulate_narrow(float value, bool bf16);
float emulate_exp2(float x);

// barriers.cpp
void emulate_init_barrier(void* barrier, int arrivals);
void emulate_arrive(void* barrier, int bytes);
void emulate_send_to(int* place, int value, void* barrier, int rank);
void emulate_arrive_at(void* barrier, int rank);
void emulate_wait_for_phase(void* barrier, int parity);

// copies.cpp
void emulate_copy_async(void* to, const void* from, int bytes, int size);
void emulate_commit_copies();
void emulate_wait_for_copies(int pending);
void emulate_arrive_after_copies(void* barrier);
void emulate_copy_box(void* to, const void* map, int x, int y, int z, void* barrier, int blocks);
void emulate_copy_bytes(void* to, const void* from, int bytes, void* barrier, int blocks);

// matrices.cpp
void emulate_load_matrices(unsigned* to, const void* row);
void emulate_load_matrices_transposed(unsigned* to, const void* row);
void emulate_store_matrices_transposed(void* row, const unsigned* from);
void emulate_mma(bool bf16, float* sums, const unsigned* a, const unsigned* b);
void emulate_mfma(bool bf16, float* sums, const unsigned* a, const unsigned* b);

// wgmma.cpp
unsigned emulate_shared_address(const void* pointer);
void emulate_begin_multiplies();
// `format` is a Format of templates/device/types.cuh.
// The lane's part of the first operand is in `registers`, unless that is null.
void emulate_multiply_async(int format, int width, float* sums, const unsigned* registers,
                            unsigned long long a, unsigned long long b, bool accumulate,
                            bool transposes_b);
void emulate_commit_multiplies();
void emulate_wait_for_multiplies(int pending);
}
