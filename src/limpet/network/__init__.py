"""PET, written once: from edge vectors to last-layer features, with ZBL and LLPR."""
