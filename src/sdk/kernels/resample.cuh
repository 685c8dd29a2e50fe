// A thread for each result. Neighbours share their taps, and read neighbours in the table.

KERNEL(THREADS) run(PARAMETERS) {
  BINDINGS;
  RELEASE_NEXT();
  AWAIT_INPUTS();
  const idx at = (idx)BLOCK_ID * THREADS + THREAD_ID;
  if (at >= RESULTS) return;
  const idx channel = at % WIDTH, cell = at / WIDTH, line = cell / COLUMNS;
  const idx column = line / LINES * COLUMNS + cell % COLUMNS;
  real total = 0;
  bool first = true;
  for (idx i = line * DOWN; i < (line + 1) * DOWN && down[i] >= 0; ++i) {
    const i64 start = down[i];
    const real weight = DECODE(down_weights[i]);
    for (idx j = column * ACROSS; j < (column + 1) * ACROSS && across[j] >= 0; ++j) {
      const u64 row = (u64)start + (u64)across[j];
      if (row >= (u64)ROWS) {
        *fault = tag;
        continue;
      }
      const real term =
          weight * DECODE(across_weights[j]) * DECODE(table[(idx)row * WIDTH + channel]);
      total = SUMS ? total + term : first || term > total || term != term ? term : total;
      first = false;
    }
  }
  result[at] = ENCODE(total);
}
