"""Harmony, the format of gpt-oss: an answer is several messages, whose headers say what each is and whom it is for."""
