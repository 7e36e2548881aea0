"""The FSDP2 backend: the local learner on every rank, with the network sharded over them."""
