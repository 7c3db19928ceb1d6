#include "arrays.h"

#include <string.h>

/* https://numpy.org/doc/stable/reference/arrays.interface.html#c-struct-access */
typedef struct {
    int two, dimensions;
    char kind;
    int item_size, flags;
    Py_intptr_t *shape, *strides;
    void *data;
} ArrayInterface;

enum { CONTIGUOUS = 0x1, ALIGNED = 0x100, NOT_SWAPPED = 0x200, WRITABLE = 0x400 };

/* The leading fields of https://arrow.apache.org/docs/format/CDataInterface.html */
typedef struct ArrowSchema {
    const char *format, *name, *metadata;
    int64_t flags, child_count;
    struct ArrowSchema **children, *dictionary;
    void (*release)(struct ArrowSchema *);
} ArrowSchema;

typedef struct ArrowArray {
    int64_t length, null_count, offset, buffer_count, child_count;
    const void **buffers;
    struct ArrowArray **children, *dictionary;
    void (*release)(struct ArrowArray *);
} ArrowArray;

static const char *fault_of(const ArrayInterface *found, int dimensions, bool writable) {
    if (found->two != 2 || !found->shape || !found->strides) return "is not a NumPy array";
    if (found->dimensions != dimensions) return "has the wrong number of dimensions";
    if (!(found->kind == 'u' && found->item_size == 1) &&
        !(found->kind == 'f' && found->item_size == 4))
        return "must hold uint8 or float32";
    if (!(found->flags & ALIGNED) || !(found->flags & NOT_SWAPPED))
        return "must be aligned and in the machine's byte order";
    if (writable && !(found->flags & WRITABLE)) return "is read-only";
    for (int i = 0; i < dimensions; i++)
        if (found->shape[i] < 1) return "is empty";
    return NULL;
}

bool borrow_array(PyObject *object, const char *name, int dimensions, bool writable, Array *array) {
    array->owner = PyObject_GetAttrString(object, "__array_struct__");
    if (!array->owner) {
        if (PyErr_ExceptionMatches(PyExc_AttributeError))
            PyErr_Format(PyExc_TypeError, "%s is not a NumPy array", name);
        return false;
    }
    const ArrayInterface *found = PyCapsule_GetPointer(array->owner, NULL);
    if (!found) return false;
    const char *fault = fault_of(found, dimensions, writable);
    if (fault) {
        PyErr_Format(PyExc_ValueError, "%s %s", name, fault);
        return false;
    }
    array->data = found->data;
    array->dimensions = dimensions;
    array->is_float = found->kind == 'f';
    array->is_contiguous = found->flags & CONTIGUOUS;
    for (int i = 0; i < dimensions; i++) {
        array->shape[i] = found->shape[i];
        array->steps[i] = found->strides[i];
    }
    return true;
}

void release_array(Array *array) { Py_CLEAR(array->owner); }

static void find_extent(const Array *array, uintptr_t *start, uintptr_t *end) {
    *start = (uintptr_t)array->data;
    *end = *start + (array->is_float ? sizeof(float) : 1);
    for (int i = 0; i < array->dimensions; i++)
        *(array->steps[i] < 0 ? start : end) +=
            (uintptr_t)array->steps[i] * (uintptr_t)(array->shape[i] - 1);
}

bool arrays_overlap(const Array *a, const Array *b) {
    uintptr_t a_start, a_end, b_start, b_end;
    find_extent(a, &a_start, &a_end);
    find_extent(b, &b_start, &b_end);
    return a_start < b_end && b_start < a_end;
}

static bool holds_four_bytes_a_pixel(const ArrowSchema *schema, const ArrowArray *array) {
    if (!schema->release || !array->release || schema->child_count != 1 || array->child_count != 1)
        return false;
    const ArrowArray *bytes = array->children[0];
    return !strcmp(schema->format, "+w:4") && !strcmp(schema->children[0]->format, "C") &&
           array->offset == 0 && bytes->offset == 0 && bytes->length / 4 >= array->length &&
           bytes->buffer_count == 2 && bytes->buffers[1];
}

PyObject *arrow_pixels(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *schema_capsule, *array_capsule;
    if (!PyArg_ParseTuple(arguments, "OO", &schema_capsule, &array_capsule)) return NULL;
    const ArrowSchema *schema = PyCapsule_GetPointer(schema_capsule, "arrow_schema");
    const ArrowArray *array = schema ? PyCapsule_GetPointer(array_capsule, "arrow_array") : NULL;
    if (!array) return NULL;
    if (!holds_four_bytes_a_pixel(schema, array))
        return PyErr_Format(PyExc_ValueError, "the Arrow array does not hold four bytes a pixel");
    return Py_BuildValue("NL", PyLong_FromVoidPtr((void *)array->children[0]->buffers[1]),
                         (long long)array->length);
}
