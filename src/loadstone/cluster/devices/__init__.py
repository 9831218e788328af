"""Workers on torch's devices. Only `finding` can be imported without torch."""
