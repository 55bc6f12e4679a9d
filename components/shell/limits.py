"""What a visitor may ask for."""

from kvlens.units import MIB

MAX_NEW_TOKENS = 1024
MAX_LANES = 3
MAX_PROMPT_CHARACTERS = 1_000_000  # beyond any model's context; it spares the tokenizer and the browser
MAX_UPLOAD = 16 * MIB
MAX_KEEPSAKE = 1_500_000  # characters of a run that its browser keeps for the case of a restart
MOST_PAGES = 200  # whose runs and uploads are remembered

# In public mode
PUBLIC_NEW_TOKENS = 256
PUBLIC_PROMPT_BYTES = 12_000  # in UTF-8, which follows the number of tokens more closely than characters do
PUBLIC_TURNS, PUBLIC_TALK_TOKENS = 5, 512  # and new tokens over all turns
PUBLIC_ENTRIES = 10_000  # lines or items in a file of prompts
PUBLIC_DRAWN_TOKENS = 20_000  # of an opened run: each lane is drawn at each of the reference's tokens
PUBLIC_SPEC_CHARACTERS = 500
PUBLIC_BUCKET = 1024
PUBLIC_RESIDUAL = 32  # at least
PUBLIC_UPLOAD = 4 * MIB
PUBLIC_QUEUE = 64
PUBLIC_JOBS_A_PAGE = 3
REPLAY_SECONDS = 900

# In public mode, for each view under Decide
SWEEP_CACHES, SWEEP_PROMPTS, SWEEP_PROMPT_TOKENS, SWEEP_SCORED_TOKENS = 40, 16, 1024, 256
SWEEP_TOKENS = 100_000  # caches × prompts × tokens; the default sweep just fits
SWEEP_HISTORY = 448, 2560  # tokens of a conversation: the least and the most that SWEEP_TOKENS may leave
BENCH_CACHES, BENCH_ROWS, BENCH_BATCH = 4, 16, 32
BENCH_HELD, BENCH_TOKENS, BENCH_STEPS = 4096, 80_000, 4000  # tokens in a workload; then both in all passes
RECALL_CACHES, RECALL_LENGTH, RECALL_TOKENS, RECALL_FACTS = 4, 2048, 8192, 40
TUNE_TEXTS, TUNE_PROMPT_TOKENS, TUNE_SCORED_TOKENS = 12, 1024, 160
