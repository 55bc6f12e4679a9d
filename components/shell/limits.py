"""What a visitor may ask for. The views under Decide add limits of their own."""

MAX_NEW_TOKENS = 1024
MAX_LANES = 3
MAX_PROMPT_CHARACTERS = 1_000_000  # beyond any model's context; it spares the tokenizer and the browser
MAX_UPLOAD = "16mb"

# In public mode
PUBLIC_NEW_TOKENS = 256
PUBLIC_PROMPT_BYTES = 12_000  # in UTF-8, which follows the number of tokens more closely than characters do
PUBLIC_SPEC_CHARACTERS = 500
PUBLIC_BUCKET = 1024
PUBLIC_RESIDUAL = 32  # at least
PUBLIC_UPLOAD = "4mb"
PUBLIC_QUEUE = 64
PUBLIC_JOBS_A_PAGE = 3
REPLAY_SECONDS = 900
