"""The cache, local workers, Ray and progress."""
