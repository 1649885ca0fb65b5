"""Runs a Hugging Face transformers model on Tenon's operators."""

from tenon.transformers._accelerate import accelerate

__all__ = ["accelerate"]
