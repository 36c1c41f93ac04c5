"""The HTTP client of a vLLM server, and the transfer of new weights to it.

Start at `server.py`, the client itself. `prompts.py` turns prompts into requests, `server_info.py` queries a server's
installation, and `weight_transfer.py` sends weights through a folder or over NCCL, with the bindings in `nccl.py`.

vLLM needs an older transformers than opsd does, so it runs in another environment and is never imported.
"""

from opsd.vllm.prompts import GENERATE_ROUTE, RequestInputs, request_inputs, require_same_ids, transcript_inputs
from opsd.vllm.server import RetryableError, Server, map_concurrently, request_pool, servers_for
from opsd.vllm.server_info import require_stop_strings
from opsd.vllm.weight_transfer import NcclSender, load_from_disk, require_same_nccl, uses_nccl
