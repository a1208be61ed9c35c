"""The back ends, which read peaks and times: on a GPU, on a CPU, and predicted."""
