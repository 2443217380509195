/** What is known about one notebook's Ray kernel. Every view of that notebook shares it. */

import { NotebookPanel } from '@jupyterlab/notebook';
import { UUID } from '@lumino/coreutils';
import { Signal } from '@lumino/signaling';

import { Event, ISize, IStatus, Server } from './api';
import { MissedOutputs } from './outputs';

export interface INote {
  text: string;
  level: 'info' | 'warning' | 'error';
}

export class NotebookKernel {
  /** It is null unless the notebook has a Ray kernel. */
  status: IStatus | null = null;
  /** The outcome of the user's last action, until they close it. */
  note: INote | null = null;
  /** A size that the notebook names, and that waits for the user's consent. */
  proposal: ISize | null = null;
  readonly changed = new Signal<this, void>(this);
  /** Emitted once for a kernel that is ready, and that has never run a cell. */
  readonly started = new Signal<this, void>(this);

  constructor(
    readonly context: NotebookPanel['context'],
    private _server: Server
  ) {
    this._outputs = new MissedOutputs(context);
    context.sessionContext.kernelChanged.connect(this._onKernelChanged, this);
    context.disposed.connect(() => {
      this._server.stop(this._key);
      this._outputs.dispose();
      Signal.clearData(this);
    });
    void context.ready.then(() => this._onKernelChanged());
  }

  /** The id by which Jupyter knows the kernel. */
  get id(): string {
    return this.context.sessionContext.session?.kernel?.id ?? '';
  }

  act<T>(action: string, fields: object = {}): Promise<T> {
    return this._server.request<T>(`kernels/${this.id}`, { action, ...fields });
  }

  update(changes: Partial<Pick<NotebookKernel, 'status' | 'note' | 'proposal'>>): void {
    Object.assign(this, changes);
    this.changed.emit();
  }

  private _onKernelChanged(): void {
    if (this.id === this._watched || !this.context.isReady) {
      return;
    }
    this._watched = this.id;
    this._server.stop(this._key);
    this._outputs.reset();
    this._key = UUID.uuid4();
    this._isNew = false;
    this.update({ status: null, note: null, proposal: null });
    if (this.id) {
      this._server.listen(this._key, event => this._onEvent(event));
    }
  }

  private _onEvent(event: Event): void {
    switch (event.type) {
      case 'connected':
        this._server.order('watch', this._key, this.id);
        if (this._outputs.needsHistory) {
          this._server.order('follow', this._key, this.id);
        }
        break;
      case 'disconnected':
        if (this.status) {
          this.update({ status: { ...this.status, state: 'offline', reason: null, usage: null, gpus: [] } });
        }
        break;
      case 'status':
        if (this.status && this.status.lost_processes !== event.status?.lost_processes) {
          this._outputs.endAll();
        }
        this.update({ status: event.status });
        break;
      case 'cells':
        this._isNew = !event.cells.length && !event.queued.length;
        this._outputs.adopt(event);
        break;
      case 'message':
        this._outputs.add(event.id, event.message);
    }
    if (this._isNew && this.status?.usage) {
      this._isNew = false;
      this.started.emit();
    }
  }

  private _outputs: MissedOutputs;
  private _key = '';
  private _watched = '';
  private _isNew = false;
}
