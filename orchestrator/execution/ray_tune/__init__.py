"""Running stages as Ray Tune trials. Every import of Tune is here."""
