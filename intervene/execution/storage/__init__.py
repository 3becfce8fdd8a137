"""What is kept between passes, within a budget, and how it is recognised again."""
