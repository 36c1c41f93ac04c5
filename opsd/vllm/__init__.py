"""The client of vLLM's server, and the ways of sending it weights. Start at `server.py`.

vLLM needs an older transformers than opsd does, so it is never imported.
"""

from opsd.vllm.prompts import GENERATE, RequestInputs, request_inputs, require_same_ids, transcript_inputs
from opsd.vllm.server import Server, TryAgain, at_once, request_pool, servers_for
from opsd.vllm.server_info import require_stop_strings
from opsd.vllm.weight_transfer import NcclSender, load_from_disk, require_same_nccl, uses_nccl
