"""bitsandbytes, through transformers' `BitsAndBytesConfig` or by its own layers."""

HOOKS: dict[str, str] = {}
