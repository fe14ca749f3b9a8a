"""Can an opponent's secret move make this agent fail?"""
