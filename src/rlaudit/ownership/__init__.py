"""Is that suspect a copy of my policy?"""
