"""SmolLM2 under llm-compressor, bitsandbytes and ModelOpt, against plain torch."""
