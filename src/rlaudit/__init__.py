"""rlaudit"""
