// For a block of THREADS that stand in rows of GROUPS, each with a vector of LANES channels. GROUPS
// is a power of two up to 32, and there is a thread for each of a row's channels.

// Gives each thread the sums over all rows for its vector.
FUNCTION void add_rows(float (&values)[LANES]) {
  constexpr int kWarps = THREADS / 32;
  __shared__ __align__(16) float parts[kWarps][GROUPS * LANES], whole[GROUPS * LANES];
  const int first = threadIdx.x % GROUPS * LANES;
  UNROLL for (int l = 0; l < LANES; ++l) {
    UNROLL for (int mask = GROUPS; mask < 32; mask *= 2) values[l] += SHUFFLE_XOR(values[l], mask);
    if (threadIdx.x % 32 < GROUPS) parts[threadIdx.x / 32][first + l] = values[l];
  }
  BARRIER();
  if (threadIdx.x < GROUPS * LANES) {
    float sum = 0;
    UNROLL for (int warp = 0; warp < kWarps; ++warp) sum += parts[warp][threadIdx.x];
    whole[threadIdx.x] = sum;
  }
  BARRIER();
  UNROLL for (int l = 0; l < LANES; ++l) values[l] = whole[first + l];
}
