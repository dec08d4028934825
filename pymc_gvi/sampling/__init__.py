"""From q to draws: importance sampling, chains, modes and calibration."""
