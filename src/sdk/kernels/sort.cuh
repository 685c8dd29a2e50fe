// A stable sort by ranks, with a thread for each element and no barriers.
//
// In round 0 an element counts those that precede it in its run of RUN. Each later round merges
// 2^WAY_BITS runs, where it finds its rank in each other one by bisection. Only the first COUNT
// elements of a run can matter, so the others are dropped. `keys` and `places` each have two
// halves, which rounds write in turn; the last round writes `result` instead.

FUNCTION bool precedes(real a, real b) {
  return DESCENDING ? a > b || (a != a && b == b) : a < b || (b != b && a == a);
}

KERNEL(THREADS) run(PARAMETERS) {
  BINDINGS;
  RELEASE_NEXT();
  AWAIT_INPUTS();
  const idx total = ROWS * LENGTH;
  const idx at = (idx)BLOCK_ID * THREADS + THREAD_ID;
  if (at >= total) return;
  const idx row = at / LENGTH, own = at % LENGTH, start = at - own;
  const i64 span = (i64)RUN << (WAY_BITS * turn);
  const idx group = own & ~(span - 1);
  const idx end = min(group + span, LENGTH);
  const idx source = (turn & 1 ? 0 : total) + start, target = (turn & 1 ? total : 0) + start;
  real key;
  idx place = own, rank = 0;
  if (turn == 0) {
    key = DECODE(x[at]);
    for (idx i = group; i < end; ++i) {
      const real other = DECODE(x[start + i]);
      rank += i < own ? !precedes(key, other) : precedes(other, key);
    }
  } else {
    const idx width = span >> WAY_BITS;
    rank = own & (width - 1);
    if (rank >= COUNT) return;
    key = keys[source + own];
    place = places[source + own];
    for (idx first = group; first < end; first += width) {
      if (own >= first && own < first + width) continue;
      idx low = 0, high = min(min(width, end - first), COUNT);
      while (low < high) {
        const idx middle = (low + high) >> 1;
        const real other = keys[source + first + middle];
        const bool before = first < own ? !precedes(key, other) : precedes(other, key);
        low = before ? middle + 1 : low;
        high = before ? high : middle;
      }
      rank += low;
    }
  }
  if (rank >= COUNT) return;
  if (span >= LENGTH) {
    result[row * COUNT + rank] = place;
  } else {
    keys[target + group + rank] = key;
    places[target + group + rank] = place;
  }
}
