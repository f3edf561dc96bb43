//! `librdmacm.so.1`. Its functions share their state with those of verbs, so all of them live in
//! `libibverbs.so.1`; this library has only the name and the symbol versions that programs ask for.
