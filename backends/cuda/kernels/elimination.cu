// What comes before and after cuSOLVER's LU factorization. T is the element's type, and `info` has
// the library's verdict on each matrix: above 0 if it met a pivot of 0.

#if defined(DETERMINANT)
// One thread for each matrix.
KERNEL(THREADS)
run(T* out, const T* factors, const int* pivots, const int* info, i64 count, i64 n) {
  AWAIT_INPUTS();
  i64 matrix = (i64)BLOCK_ID * THREADS + THREAD_ID;
  if (matrix >= count) return;
  double product = 1;
  for (i64 k = 0; k < n; ++k) {
    double pivot = factors[(matrix * n + k) * n + k];
    product *= pivots[matrix * n + k] == k + 1 ? pivot : -pivot;
  }
  out[matrix] = n > 0 && info[matrix] > 0 ? 0 : (T)product;
}
#else
// One thread for each element: the identity to solve for, or NaN where there is no inverse.
KERNEL(THREADS)
run(T* out, const T* factors, const int* pivots, const int* info, i64 count, i64 n) {
  AWAIT_INPUTS();
  i64 at = (i64)BLOCK_ID * THREADS + THREAD_ID;
  if (at >= count) return;
  out[at] = info[at / (n * n)] > 0 ? (T)FLOAT_BITS(0x7fc00000) : (T)(at / n % n == at % n);
}
#endif
