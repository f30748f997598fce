/* A library that has only the variables which -DSYMBOLS lists. */

int SYMBOLS;
