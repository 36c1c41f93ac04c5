"""What happens inside a decoder and its head: attention, recurrence, decoding and their kernels."""
