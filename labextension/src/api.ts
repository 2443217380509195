/** The server extension's routes, and the shapes of what they send. */

import { URLExt } from '@jupyterlab/coreutils';
import { IOutput } from '@jupyterlab/nbformat';
import { ServerConnection } from '@jupyterlab/services';

export type Resources = Record<string, number>;
export type Reasons = Record<string, string>;

export interface IStatus {
  name: string;
  state: string;
  reason: string | null;
  resources: Resources;
  profile: string | null;
  host: string | null;
  usage: { cpu: number; memory: number } | null;
  gpus: { busy: number; memory: number; total: number }[];
  is_pending: boolean;
  is_detached: boolean;
  shared_with: string | null;
  resizing: string | null;
  death: [cause: string, isOfMemory: boolean, outcome: string | null] | null;
  lost_processes: number;
}

export interface ISize {
  resources: Resources;
  profile: string | null;
}

export interface IChoice {
  profile: string;
  description: string;
  resources: Resources;
  max: Resources;
  obstacle: string | null;
}

export interface IOverview {
  total: Resources;
  free: Resources;
  most_free: Resources;
  can_grow: boolean;
  quota: { namespace: string; used: Resources; limits: Resources };
  choices: IChoice[];
  dashboard: string | null;
}

/** One run of a cell. `id` is that of its message, and `cell_id` that of the notebook's cell. */
export interface IExecution {
  id: string;
  cell_id: string;
  code: string;
  execution_count: number | null;
  outputs: IOutput[];
  running: boolean;
  cut: number;
  ended: number;
}

export type Message = [type: string, content: Record<string, unknown>];

export interface IHistory {
  cells: IExecution[];
  queued: IExecution[];
  messages: Record<string, Message[]>;
}

export type Event =
  | { type: 'status'; status: IStatus | null }
  | ({ type: 'cells' } & IHistory)
  | { type: 'message'; id: string; message: Message }
  | { type: 'connected' }
  | { type: 'disconnected' };

/** An error of raykernels. `skipped` names what the refused action would have lost. */
export class Refusal extends Error {
  constructor(
    message: string,
    readonly skipped: Reasons = {}
  ) {
    super(message);
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export class Server {
  constructor(readonly settings: ServerConnection.ISettings) {}

  /** Send a GET, or with a `body` a POST. */
  async request<T>(path: string, body?: object, query: Record<string, string> = {}): Promise<T> {
    const url = URLExt.join(this.settings.baseUrl, 'raykernels', path) + URLExt.objectToQueryString(query);
    const init = body ? { method: 'POST', body: JSON.stringify(body) } : {};
    const response = await ServerConnection.makeRequest(url, init, this.settings).catch(() => {
      throw new Error('The Jupyter server does not answer.');
    });
    if (response.status === 404) {
      throw new Error('This Jupyter server does not run the raykernels extension. Restart it.');
    }
    if (!response.ok && response.status !== 409) {
      throw await ServerConnection.ResponseError.create(response);
    }
    const answer = (await response.json()) as { value: T; message: string; skipped: Reasons };
    if (!response.ok) {
      throw new Refusal(answer.message, answer.skipped);
    }
    return answer.value;
  }

  /** Pass the events for `key` to `listener`. It gets `connected` each time that it should give its orders. */
  listen(key: string, listener: (event: Event) => void): void {
    this._listeners.set(key, listener);
    if (this._socket?.readyState === WebSocket.OPEN) {
      listener({ type: 'connected' });
    } else if (!this._socket) {
      this._connect();
    }
  }

  stop(key: string): void {
    if (this._listeners.delete(key)) {
      this.order('stop', key, '');
    }
  }

  order(order: 'watch' | 'follow' | 'stop', key: string, kernel: string): void {
    if (this._socket?.readyState === WebSocket.OPEN) {
      this._socket.send(JSON.stringify({ order, key, kernel }));
    }
  }

  private _connect(): void {
    const { wsUrl, token, appendToken } = this.settings;
    const query = appendToken && token ? URLExt.objectToQueryString({ token }) : '';
    const socket = new this.settings.WebSocket(URLExt.join(wsUrl, 'raykernels/events') + query);
    this._socket = socket;
    socket.onopen = () => {
      this._failures = 0;
      this._listeners.forEach(listener => listener({ type: 'connected' }));
    };
    socket.onmessage = message => {
      const event = JSON.parse(message.data as string) as Event & { key: string };
      this._listeners.get(event.key)?.(event);
    };
    socket.onclose = () => {
      this._listeners.forEach(listener => listener({ type: 'disconnected' }));
      setTimeout(() => this._connect(), Math.min(500 * 2 ** this._failures++, 15_000));
    };
  }

  private _listeners = new Map<string, (event: Event) => void>();
  private _socket: WebSocket | null = null;
  private _failures = 0;
}
