"""The study of watermarked data sets: the tasks `data`, `data-lerobot` and `data-cost`."""
