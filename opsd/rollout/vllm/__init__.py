"""Sampling from vLLM servers over HTTP. vLLM needs an older transformers than opsd does, so it is never imported."""
