"""The indexer's top k, where AITER keeps its FlyDSL kernel."""
