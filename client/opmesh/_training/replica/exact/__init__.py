"""Makes a step give what one process would: the weights of its loss, its layers, its trial."""
