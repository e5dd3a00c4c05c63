"""Pools: their options, limits and recovery, and which source each draws on."""
