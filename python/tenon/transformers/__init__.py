"""Runs a Hugging Face transformers model on Tenon's operators."""

from tenon.transformers._accelerate import accelerate
from tenon.transformers._load import load

__all__ = ["accelerate", "load"]
