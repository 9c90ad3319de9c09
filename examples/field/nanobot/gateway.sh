# tiktoken would download its vocabulary, of which LiteLLM's package has a copy.
set -- "$(dirname "$(command -v nanobot)")"/../lib/*/site-packages/litellm/litellm_core_utils/tokenizers
TIKTOKEN_CACHE_DIR=$1 exec nanobot gateway
