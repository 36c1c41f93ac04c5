"""The computations inside a decoder and its LM head on the packed path: attention, recurrence and their kernels.

Start at `attention.py`. The modules, by topic and in reading order:

- Attention: `attention.py` plugs into transformers, `attention_plan.py` decides which keys each query attends to, and
  `gathered_attention.py` executes that plan. `attention_backends.py` chooses among the kernels in
  `attention_kernels.py` and `cuda_attention.py`.
- Recurrent layers: `recurrence.py` runs the scans that `scan_plan.py` schedules. `delta_net.py` and `delta_rule.py`
  implement the scan of a gated delta net.
- Linear layers: `head.py` is the LM head, `quantized_linear.py` and `quantized_weight.py` are 4-bit and 8-bit layers,
  and `cpu_matmul.py` has faster products for CPUs.
- Patching and compiling: `layer_forward.py` extends transformers' decoder layers, and `compiling.py` wraps
  `torch.compile` with a fallback.
"""
