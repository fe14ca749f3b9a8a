"""Atomic writes, the file format of policies and keys, and decoding pickles safely."""
