/* The extension module, on Python's stable ABI. Only program.py calls it. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "job.h"
#include "threads.h"

#ifdef __x86_64__
#include "x86_features.h"
#endif

#include <string.h>

/* Fastest first. */
static const Path *const paths[] = {
#if defined(__x86_64__)
    &avx512_vnni_path,
#if HAS_AVX_VNNI
    &avx_vnni_path,
#endif
    &avx2_path,
#elif defined(__aarch64__)
    &neon_dot_path,
    &neon_path,
#endif
    &portable_path,
};
enum { PATH_COUNT = sizeof paths / sizeof *paths };
static bool is_usable[PATH_COUNT]; /* asking the CPU is slow in a virtual machine */

/* The mean number of taps from which summing in 16 bits is quicker than widening each. On x86-64, widening is a
 * multiplication too, and AMD's first Zen has only one narrow multiplier. No result depends on this. */
static int shortest_run(void) {
#if defined(__x86_64__)
    if (is_first_zen())
        return 2;
#endif
    return 3;
}

static PyObject *supported_paths(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *found = PyList_New(0);
    for (int index = 0; found && index < PATH_COUNT; index++) {
        const Path *path = paths[index];
        if (!is_usable[index])
            continue;
        PyObject *entry = Py_BuildValue("siiiii", path->name, path->lanes, path->vectors, path->centre,
                                        path->adds_pairs, shortest_run());
        if (!entry || PyList_Append(found, entry))
            Py_CLEAR(found);
        Py_XDECREF(entry);
    }
    return found;
}

static bool is_interrupted(void *caller) {
    PyThreadState **state = caller;
    PyEval_RestoreThread(*state);
    const bool has_raised = PyErr_CheckSignals();
    *state = PyEval_SaveThread();
    return has_raised;
}

static Port port_of(const Py_buffer *array) {
    const char type = array->format[strlen(array->format) - 1];
    const bool is_int32 = type == 'l' && array->itemsize == 4; /* on Windows, NumPy's int32 is a long */
    return (Port){array->buf, is_int32 ? 'i' : type, array->itemsize};
}

/* The arrays are the steps, the constants, the arenas, and then the ports. */
static PyObject *run_on(Job *job, const Py_buffer *arrays, Port *ports, Py_ssize_t count) {
    for (Py_ssize_t index = 3; index < count; index++)
        ports[index - 3] = port_of(&arrays[index]);
    job->steps = arrays[0].buf, job->step_count = arrays[0].len / sizeof(Step);
    job->constants = arrays[1].buf;
    job->arenas = arrays[2].buf, job->arena_size = arrays[2].shape[1];
    job->ports = ports;
    PyThreadState *state = PyEval_SaveThread();
    job->is_interrupted = is_interrupted, job->caller = &state;
    run_job(job);
    PyEval_RestoreThread(state);
    return job->status == INTERRUPTED ? NULL : PyBool_FromLong(job->status == RUNNING);
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Job job = {0};
    const char *name;
    PyObject *objects, *result = NULL;
    Py_ssize_t batch, group, held = 0;
    if (!PyArg_ParseTuple(arguments, "snniiO!", &name, &batch, &group, &job.threads, &job.arena_count, &PyTuple_Type,
                          &objects))
        return NULL;
    job.batch = batch, job.group = group;
    for (int index = 0; index < PATH_COUNT; index++) {
        if (is_usable[index] && !strcmp(name, paths[index]->name))
            job.path = paths[index];
    }
    if (!job.path)
        return PyErr_Format(PyExc_ValueError, "this CPU lacks the path %s", name);
    const Py_ssize_t count = PyTuple_Size(objects);
    Py_buffer *arrays = PyMem_Malloc(count * (sizeof *arrays + sizeof(Port)));
    if (!arrays)
        return PyErr_NoMemory();
    while (held < count &&
           !PyObject_GetBuffer(PyTuple_GetItem(objects, held), arrays + held, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT))
        held++;
    if (held == count)
        result = run_on(&job, arrays, (Port *)(arrays + count), count);
    while (held)
        PyBuffer_Release(arrays + --held);
    PyMem_Free(arrays);
    return result;
}

static PyMethodDef functions[] = {
    {"paths", supported_paths, METH_NOARGS, "The paths that this CPU has, fastest first."},
    {"run", run, METH_VARARGS, "run(path, batch, group, threads, arenas, arrays): whether the inputs were valid."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = functions};

#define AS_WORD(name) #name " "
#define ADD_OPERATION(name) PyModule_AddIntConstant(module, #name, name) ||
#define ADD_STAGE(name, bit) PyModule_AddIntConstant(module, #name, bit) ||

PyMODINIT_FUNC PyInit__kernels(void) {
    for (int index = 0; index < PATH_COUNT; index++)
        is_usable[index] = paths[index]->is_supported();
    PyObject *module = PyModule_Create(&definition);
    if (module && (OPERATIONS(ADD_OPERATION) STAGES(ADD_STAGE) PyModule_AddIntMacro(module, SLACK) ||
                   PyModule_AddIntMacro(module, MOST_THREADS) ||
                   PyModule_AddStringConstant(module, "KERNELS", KERNELS(AS_WORD)) ||
                   PyModule_AddStringConstant(module, "FIELDS", FIELDS(AS_WORD))))
        Py_CLEAR(module);
    return module;
}
