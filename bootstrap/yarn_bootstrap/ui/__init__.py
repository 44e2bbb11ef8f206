"""How a run looks to a person: in a terminal, on its page and in TensorBoard."""
