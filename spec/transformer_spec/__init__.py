from transformer_spec.config import END, PAD, PRESETS, START, TABLE_3, UNKNOWN, Config
from transformer_spec.errors import InputError
