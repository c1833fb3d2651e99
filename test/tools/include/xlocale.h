/*
 * xlocale.h
 *	  conda-forge builds PostgreSQL against a C library old enough to have
 *	  this header, so the server's headers include it.
 */
#include <locale.h>
