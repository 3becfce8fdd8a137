"""Finding where a variable is: a screen of every site, exact scores, a few fits and a verdict."""
