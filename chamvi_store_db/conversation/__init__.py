"""Conversations: their records, and the rules that both backends share."""
