"""Conversations: their spellings, their template, and the tokens that the assistant writes."""
