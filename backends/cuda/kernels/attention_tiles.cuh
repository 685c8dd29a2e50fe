// Brings an item's queries, keys and values to shared memory, on capability 8.0 and later. It
// follows attention.cuh; a warp takes SLABS of 16 queries.
//
// The queries lie first. Keys and values come in tiles of KEYS, through two buffers filled by
// cp.async: one barrier a tile says both that this tile has arrived and that every warp has left
// the last, whose buffer is then refilled. Rows are padded by 16 bytes, against bank conflicts.

constexpr int kThreads = ROWS / SLABS * 2;
constexpr int kPitch = kSteps * 32 + 16;
constexpr int kValueRowSteps = (VALUE_DEPTH * ELEMENT_BYTES + 31) / 32;
constexpr int kValuePitch = kValueRowSteps * 32 + 16;
constexpr int kBuffer = KEYS * (kPitch + kValuePitch);

// Copies `rows` rows from `first` on. What lies past the operand's end or its depth becomes zero.
template <int rows, int steps, int depth>
FUNCTION void fetch(u32 to, const char* from, i64 stride, int first, int end) {
  constexpr int kChunks = steps * 2;
  UNROLL for (int pass = 0; pass < (rows * kChunks + kThreads - 1) / kThreads; ++pass) {
    const int at = pass * kThreads + threadIdx.x, row = at / kChunks, chunk = at % kChunks;
    const bool valid = first + row < end && chunk * 16 < depth * ELEMENT_BYTES;
    if (rows * kChunks % kThreads == 0 || row < rows) {
      copy_async(to + row * (steps * 32 + 16) + chunk * 16,
                 valid ? from + (first + row) * stride + chunk * 16 : from, valid);
    }
  }
}

FUNCTION int tile_offset(int key) { return ROWS * kPitch + key / KEYS % 2 * kBuffer; }

FUNCTION void fetch_tile(const Arguments& args, const Item& item, u32 base, int key) {
  const u32 to = base + tile_offset(key);
  fetch<KEYS, kSteps, DEPTH>(to, item.start(args.k, args.group), args.k.row, key, item.end);
  fetch<KEYS, kValueRowSteps, VALUE_DEPTH>(to + KEYS * kPitch, item.start(args.v, args.group),
                                           args.v.row, key, item.end);
  commit_copies();
}

FUNCTION void start_tiles(const Arguments& args, const Item& item, u32 base) {
  if (item.end <= 0) return;
  fetch<ROWS, kSteps, DEPTH>(base, item.start(args.q), args.q.row, item.first, args.queries);
  fetch_tile(args, item, base, 0);
}

// Gives the offset of the tile's keys, which its values follow.
FUNCTION int await_tile(const Arguments& args, const Item& item, u32 base, int key) {
  await_copies<0>();
  __syncthreads();
  if (key + KEYS < item.end) fetch_tile(args, item, base, key + KEYS);
  return tile_offset(key);
}
