"""The operations of the forward pass, and the storage of weights and caches. No family's name appears here."""
