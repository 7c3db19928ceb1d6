/* Other libraries' memory, through two published protocols that need no linking.
 *
 * The buffer protocol joined the stable ABI only in Python 3.11, so arrays come through NumPy's
 * array interface instead. Pillow's pixels come through Arrow's C data interface.
 */
#ifndef ARRAYS_H
#define ARRAYS_H

#include <Python.h>

#include "kernels.h"

#define MOST_DIMENSIONS 4

typedef struct {
    PyObject *owner; /* keeps the memory alive until release_array */
    uint8_t *data;
    ptrdiff_t shape[MOST_DIMENSIONS], steps[MOST_DIMENSIONS];
    int dimensions;
    bool is_float, is_contiguous;
} Array;

/* Takes a non-empty array of uint8 or float32. If it returns false, an exception is set. */
bool borrow_array(PyObject *object, const char *name, int dimensions, bool writable, Array *array);
void release_array(Array *array);
bool arrays_overlap(const Array *a, const Array *b);

/* (address, pixels) of an Arrow array of four bytes a pixel, given its two capsules. */
PyObject *arrow_pixels(PyObject *module, PyObject *arguments);

#endif
