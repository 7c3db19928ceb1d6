/* The kernels as a Python module: checks every argument, then works without the GIL.
 * _native.pyi documents the functions. */
#include "arrays.h"
#include "jpeg.h"
#include "rows.h"

#include <string.h>

/* Far below the length at which a float no longer tells neighbouring pixels apart. */
#define LONGEST_SIDE (1 << 16)
#define LARGEST_PATCH_FACTOR 256

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

/* A converter for PyArg_ParseTuple. */
static int loops_named(PyObject *name, void *result) {
    const Loops *every[] = {avx2_loops(), &portable_loops};
    for (size_t i = 0; PyUnicode_Check(name) && i < sizeof every / sizeof *every; i++)
        if (every[i] && PyUnicode_CompareWithASCIIString(name, every[i]->name) == 0) {
            *(const Loops **)result = every[i];
            return true;
        }
    return require(false, "no such instruction set on this processor");
}

/* Takes the last three dimensions as height, width and channel. */
static bool as_picture(const Array *array, Picture *picture) {
    const ptrdiff_t *shape = array->shape + array->dimensions - 3;
    const ptrdiff_t *steps = array->steps + array->dimensions - 3;
    *picture = (Picture){array->data, shape[0], shape[1],        shape[2], steps[0],
                         steps[1],    steps[2], array->is_float, NULL};
    /* NumPy may give any step for a dimension of one. */
    if (picture->width == 1)
        picture->pixel_step = picture->channels == 4 || array->is_float ? 4 : 1;
    return require(picture->channels == 3 || picture->channels == 4, "expected 3 or 4 channels") &&
           require(larger(picture->height, picture->width) <= LONGEST_SIDE, "a side is too long");
}

static bool as_source(const Array *array, Picture *source) {
    return require(!array->is_float, "the source must hold uint8") && as_picture(array, source);
}

static bool is_planar(const Picture *picture) {
    return picture->channels == 3 && picture->pixel_step == (picture->is_float ? 4 : 1);
}

typedef struct {
    Array source_array, target_array;
    Picture source, target;
} Pair;

static bool borrow_pair(PyObject *source, PyObject *target, Pair *pair) {
    return borrow_array(source, "the source", 3, false, &pair->source_array) &&
           borrow_array(target, "the target", 3, true, &pair->target_array) &&
           as_source(&pair->source_array, &pair->source) &&
           as_picture(&pair->target_array, &pair->target) &&
           require(!arrays_overlap(&pair->source_array, &pair->target_array),
                   "the source and the target overlap");
}

static PyObject *finish(Pair *pair, Status status) {
    release_array(&pair->source_array);
    release_array(&pair->target_array);
    if (status == OUT_OF_MEMORY) PyErr_NoMemory();
    require(status != BAND_TOO_SHORT, "the source lacks rows that the target depends on");
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static bool lies_within(ptrdiff_t top, ptrdiff_t rows, ptrdiff_t height) {
    return require(height >= 1 && height <= LONGEST_SIDE && top >= 0 && top <= height - rows,
                   "the band lies outside its picture");
}

static PyObject *py_resize_as_pillow(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const Loops *loops;
    PyObject *source, *target;
    Band band;
    int down_first;
    if (!PyArg_ParseTuple(arguments, "O&OO(nnnn)p", loops_named, &loops, &source, &target,
                          &band.source_top, &band.source_height, &band.target_top,
                          &band.target_height, &down_first))
        return NULL;
    Pair pair = {0};
    Status status = DONE;
    if (borrow_pair(source, target, &pair) &&
        require(is_planar(&pair.target) || (is_rgbx(&pair.target) && !pair.target.is_float),
                "the target must be planar or RGBX") &&
        lies_within(band.source_top, pair.source.height, band.source_height) &&
        lies_within(band.target_top, pair.target.height, band.target_height)) {
        PyThreadState *thread = PyEval_SaveThread();
        status = resize_as_pillow(loops, &pair.source, &pair.target, band, down_first);
        PyEval_RestoreThread(thread);
    }
    return finish(&pair, status);
}

static PyObject *py_resize_as_torch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const Loops *loops;
    PyObject *source, *target;
    int block, rounded;
    if (!PyArg_ParseTuple(arguments, "O&OOip", loops_named, &loops, &source, &target, &block,
                          &rounded))
        return NULL;
    Pair pair = {0};
    Status status = DONE;
    if (borrow_pair(source, target, &pair) &&
        require(is_planar(&pair.target), "the target must be planar") &&
        require(rounded || pair.target.is_float, "unrounded values need a target of float32") &&
        require(block >= 0 && !(block & (block - 1)), "the block must be 0 or a power of two")) {
        PyThreadState *thread = PyEval_SaveThread();
        status = resize_as_torch(loops, &pair.source, &pair.target, block, rounded);
        PyEval_RestoreThread(thread);
    }
    return finish(&pair, status);
}

static bool is_float_matrix(const Array *array, ptrdiff_t rows, ptrdiff_t columns) {
    return array->is_float && array->is_contiguous && array->shape[0] == rows &&
           array->shape[1] == columns;
}

static bool patches_fit(const Picture *frame, ptrdiff_t frames, PatchShape shape,
                        const Array *out) {
    ptrdiff_t side = shape.side, depth = shape.depth;
    return require(smaller(smaller(side, depth), shape.merge) >= 1 &&
                       larger(larger(side, depth), shape.merge) <= LARGEST_PATCH_FACTOR,
                   "the patch's shape is out of range") &&
           require(frame->height % (side * shape.merge) == 0 &&
                       frame->width % (side * shape.merge) == 0,
                   "the frames do not divide into blocks of patches") &&
           require(is_float_matrix(out,
                                   ((frames - 1) / depth + 1) * (frame->height / side) *
                                       (frame->width / side),
                                   3 * depth * side * side),
                   "the target must be contiguous float32, with a row for each patch");
}

static PyObject *py_write_patches(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *frames_object, *table_object, *out_object;
    PatchShape shape;
    if (!PyArg_ParseTuple(arguments, "OO(nnn)O", &frames_object, &table_object, &shape.side,
                          &shape.merge, &shape.depth, &out_object))
        return NULL;
    Array frames = {0}, table = {0}, out = {0};
    Picture frame;
    if (borrow_array(frames_object, "the source", 4, false, &frames) &&
        borrow_array(table_object, "the table", 2, false, &table) &&
        borrow_array(out_object, "the target", 2, true, &out) && as_source(&frames, &frame) &&
        require(is_float_matrix(&table, 3, 256), "the table must be contiguous float32, 3 x 256") &&
        patches_fit(&frame, frames.shape[0], shape, &out) &&
        require(!arrays_overlap(&frames, &out) && !arrays_overlap(&table, &out),
                "the target overlaps the source or the table")) {
        PyThreadState *thread = PyEval_SaveThread();
        write_patches(&frame, frames.shape[0], frames.steps[0], (const float *)table.data, shape,
                      (float *)out.data);
        PyEval_RestoreThread(thread);
    }
    release_array(&frames);
    release_array(&table);
    release_array(&out);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* A converter for PyArg_ParseTuple. Only bytes will do, since they cannot change meanwhile. */
static int as_bytes(PyObject *object, void *result) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(object, &data, &size) < 0) return false;
    *(Bytes *)result = (Bytes){(const uint8_t *)data, size};
    return true;
}

/* A converter for PyArg_ParseTuple. */
static int as_component(PyObject *tables, void *result) {
    Component *component = result;
    return require(PyTuple_Check(tables), "a component must be a tuple of tables") &&
           PyArg_ParseTuple(tables, "O&O&O&", as_bytes, &component->steps, as_bytes, &component->dc,
                            as_bytes, &component->ac);
}

static bool is_interleaved(const Picture *picture) {
    return !picture->is_float && picture->channel_step == 1 &&
           (picture->pixel_step == picture->channels || picture->width == 1);
}

static bool suits_scan(const Picture *target, const BaselineScan *scan) {
    bool resizes = target->height != scan->height || target->width != scan->width;
    return require(is_interleaved(target), "the target must be RGB or RGBX") &&
           require(!resizes || is_rgbx(target), "a target of another size must be RGBX");
}

static PyObject *py_decode_jpeg(PyObject *Py_UNUSED(module), PyObject *arguments) {
    BaselineScan scan;
    Component *ycc = scan.components;
    PyObject *target_object;
    ptrdiff_t start;
    int down_first;
    if (!PyArg_ParseTuple(arguments, "O&n(nn)O&O&O&(nn)nOp", as_bytes, &scan.data, &start,
                          &scan.height, &scan.width, as_component, ycc, as_component, ycc + 1,
                          as_component, ycc + 2, &scan.across, &scan.down, &scan.restart_interval,
                          &target_object, &down_first))
        return NULL;
    Array array = {0};
    Picture target;
    Status status = DECLINED;
    if (borrow_array(target_object, "the target", 3, true, &array) && as_picture(&array, &target) &&
        require(smaller(scan.height, scan.width) >= 1 &&
                    larger(scan.height, scan.width) <= LONGEST_SIDE,
                "the size is out of range") &&
        suits_scan(&target, &scan) &&
        require(start >= 0 && start <= scan.data.size, "the scan starts outside the data") &&
        require(1 <= scan.down && scan.down <= scan.across && scan.across <= 2,
                "the sampling must be 1 x 1, 2 x 1 or 2 x 2") &&
        require(scan.restart_interval >= 0, "the restart interval is negative")) {
        scan.data = (Bytes){scan.data.data + start, scan.data.size - start};
        PyThreadState *thread = PyEval_SaveThread();
        status = decode_jpeg(&scan, &target, down_first);
        PyEval_RestoreThread(thread);
    }
    release_array(&array);
    if (status == OUT_OF_MEMORY) PyErr_NoMemory();
    return PyErr_Occurred() ? NULL : PyBool_FromLong(status == DONE);
}

static PyObject *py_decode_base64(PyObject *Py_UNUSED(module), PyObject *text) {
    Py_ssize_t length;
    const char *digits = PyUnicode_AsUTF8AndSize(text, &length);
    if (!digits || !require(length % 4 == 0, "the text must hold whole groups")) return NULL;
    PyObject *result = PyBytes_FromStringAndSize(NULL, length / 4 * 3);
    if (!result) return NULL;
    uint8_t *out = (uint8_t *)PyBytes_AsString(result);
    PyThreadState *thread = PyEval_SaveThread();
    bool is_base64 = decode_base64((const uint8_t *)digits, length / 4, out);
    PyEval_RestoreThread(thread);
    if (is_base64) return result;
    Py_DECREF(result);
    return Py_NewRef(Py_None);
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    const Loops *avx2 = avx2_loops();
    return avx2 ? Py_BuildValue("(ss)", avx2->name, portable_loops.name)
                : Py_BuildValue("(s)", portable_loops.name);
}

static PyMethodDef functions[] = {
    {"resize_as_pillow", py_resize_as_pillow, METH_VARARGS, NULL},
    {"resize_as_torch", py_resize_as_torch, METH_VARARGS, NULL},
    {"write_patches", py_write_patches, METH_VARARGS, NULL},
    {"decode_jpeg", py_decode_jpeg, METH_VARARGS, NULL},
    {"decode_base64", py_decode_base64, METH_O, NULL},
    {"arrow_pixels", arrow_pixels, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                 .m_methods = functions};

__attribute__((visibility("default"))) PyObject *PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "LONGEST_SIDE", LONGEST_SIDE) < 0)
        Py_CLEAR(module);
    return module;
}
