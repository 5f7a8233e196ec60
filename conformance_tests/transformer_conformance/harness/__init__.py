"""What a check is written with: draws, cases, the implementation under test and the search."""
