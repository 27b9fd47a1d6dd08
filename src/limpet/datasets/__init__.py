"""Making data sets as MAD-1.5 was made: generating, selecting, cleaning and splitting."""
