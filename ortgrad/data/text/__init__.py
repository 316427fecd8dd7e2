"""Texts as tokens: to classify, to embed, to tag, to translate or to continue."""
