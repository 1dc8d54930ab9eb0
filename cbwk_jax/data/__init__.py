"""File readers, and generated stand-ins for their data."""

from cbwk_jax.data.ranking.queries import RankingData, read_ranking
from cbwk_jax.data.stand_ins import ranking_stand_in, routing_stand_in

__all__ = ["RankingData", "ranking_stand_in", "read_ranking", "routing_stand_in"]
