"""What few runs need. The plain path imports none of it."""
