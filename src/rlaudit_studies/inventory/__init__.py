"""The study of `inventory`, on real files and on generated registries."""
